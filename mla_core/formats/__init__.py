"""The bytes of a cache page: which values a token has, and where they lie."""
