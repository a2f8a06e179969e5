"""Who is calling, and what they may use: keys, limits, private caches and model aliases."""
