"""What a second engine resumes from, and what it must miss."""
