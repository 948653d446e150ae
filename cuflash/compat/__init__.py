"""Stand-ins with other libraries' signatures: the modules `torch`, `jax`, `flash_attn` and `transformers`.

Each only translates its arguments, and refuses by name what it cannot honour. Import the one that you need.
"""
