"""The user's own data: folders, archives, tables and caption files."""
