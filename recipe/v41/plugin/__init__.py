"""The border with vLLM, and the only package that imports it. Importing this package alone does not."""
