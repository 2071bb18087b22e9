"""What is stored, and what it means. The builder writes with these very definitions."""
