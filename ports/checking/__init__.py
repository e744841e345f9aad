"""The one judge of "equal", for converting, exporting and comparing."""
