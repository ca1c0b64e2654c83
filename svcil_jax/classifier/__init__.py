"""The classifier: its public interface, and the parts that its methods are composed of."""
