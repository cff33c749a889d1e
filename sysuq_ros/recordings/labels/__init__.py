"""Label formats. Each reader converts `LabelFiles` to `Labels`, and `formats` selects the reader."""
