"""Tables, figures and HTML reports of finished runs."""
