"""HTML pages, plots, tables and terminal output, made from results."""
