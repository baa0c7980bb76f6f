"""The `math` grader: reads a reply's final answer and compares it with the gold."""
