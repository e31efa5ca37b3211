"""The models folder: finding, configuring, loading and polling its models and table files, and importing new ones."""
