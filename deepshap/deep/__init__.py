"""The Deep SHAP engine. Read it in this order: engine, trace/graph, rules/hook, program, sweep."""
