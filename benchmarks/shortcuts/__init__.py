"""Whether an audit finds planted shortcuts, and finds none in models that did not learn them."""
