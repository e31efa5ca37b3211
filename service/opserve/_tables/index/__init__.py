"""An approximate index on a column of vectors. It only proposes rows, which are then filtered and scored exactly."""
