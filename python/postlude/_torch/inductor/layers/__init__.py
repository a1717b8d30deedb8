"""Experts and losses. They are cut out of Dynamo's graph, so that Postlude derives their backward pass."""
