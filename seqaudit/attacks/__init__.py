"""The threat model, the attack methods, and the runner that validates and replays their edits."""
