"""Model families, their prompts and their image features."""
