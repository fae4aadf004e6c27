"""Other tools' results, saved as studies."""
