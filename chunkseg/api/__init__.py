"""The commands, as functions. Each takes the options of `ExecutionOptions` as keywords."""
