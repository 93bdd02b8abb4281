"""Parse, validate, build and serialize RecBole's `Config`."""
