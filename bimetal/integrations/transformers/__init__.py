"""Loading through transformers. checkpoints/plan.py decides and reads; these modules hand it the model."""
