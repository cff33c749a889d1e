"""Box columns, matching, errors, settings and file handling, on which every other package builds."""
