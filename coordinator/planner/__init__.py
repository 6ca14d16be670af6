"""Makes the plan from a model's sizes and a host's topology. `make_plan.py` lists the steps."""
