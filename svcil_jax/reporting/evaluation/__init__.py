"""Tables and the HTML report of `Classifier.evaluate`."""
