"""Execution on Ray Core, Data, Train and Tune. No other package imports Ray."""
