"""Works out from a prediction what the views show: causes, spans, memory and traffic."""
