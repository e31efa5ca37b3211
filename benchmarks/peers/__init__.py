"""Each peer's calls for a case. Where a peer has several ways to do a job, all are tried, and its best counts."""
