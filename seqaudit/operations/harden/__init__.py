"""The harden operation: fine-tune a model with a defense, between two audits."""
