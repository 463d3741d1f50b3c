"""Takes a job's data from a file to rows, from a row to text, and from text to tokens."""
