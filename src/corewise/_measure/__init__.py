"""Tools that measure or predict a model's speed and quality: both benches, the planner and evaluation."""
