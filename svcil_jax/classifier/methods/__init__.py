"""The built-in methods. The registry imports each module only when its method is used."""
