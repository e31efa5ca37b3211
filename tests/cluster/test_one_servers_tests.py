"""One server's tests, on a front. Those that use `if_version`, `add` with no key or the order of rows are left out."""

# ruff: noqa: F401

from tests.tables.test_against_a_dict import test_in_memory
from tests.tables.test_documents import (
    documents,
    test_a_bad_filter_deletes_nothing,
    test_a_bad_record_changes_nothing,
    test_a_filter_has_limits,
    test_a_pipeline_refuses_text_that_could_be_a_reference,
    test_adding_a_column,
    test_dates_and_nulls_as_tensors_and_as_records,
    test_keys_as_text_survive_javascript,
)
from tests.tables.test_documents_against_a_dict import test_documents_in_memory
from tests.tables.test_files import cli, test_a_backup_restores_every_datatype
from tests.tables.test_ordinary_files import test_documents_go_out_and_come_back
from tests.tables.test_pipelines import (
    test_steps_feed_a_search_and_read_its_columns,
    test_the_last_step_writes_once_even_if_retried,
    test_what_a_pipeline_refuses,
)
from tests.tables.test_routes import (
    docs,
    test_a_bad_schema_is_refused,
    test_a_bad_search_is_named,
    test_a_bad_write_changes_nothing,
    test_a_filter_rounds_bare_numbers_to_a_float_column_and_keeps_keys_exact,
    test_a_retry_is_applied_once,
    test_an_empty_table_answers,
    test_every_datatype_is_kept_exactly,
    test_filters,
    test_limits_and_names,
    test_lookups_and_bags,
    test_other_body_forms_and_resident_arguments,
)
