"""The built-in backends. Choose one by `storage_type` or URL; there is no need to import them."""
