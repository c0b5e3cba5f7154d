//! What a recipe leaves unsaid, and how a run that did not learn ends.
