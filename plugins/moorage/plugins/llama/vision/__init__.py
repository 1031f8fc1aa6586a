"""Images. Only a model with a projector imports these modules."""
