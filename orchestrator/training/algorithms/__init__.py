"""The parts that an algorithm preset chooses among."""
