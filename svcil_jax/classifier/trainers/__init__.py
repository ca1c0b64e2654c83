"""How a method's backbone changes from task to task."""
