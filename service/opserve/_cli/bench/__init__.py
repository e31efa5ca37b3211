"""`opserve bench`: a load test of one model."""
