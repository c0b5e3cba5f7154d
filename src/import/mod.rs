//! Recipes from the YAML files of other trainers.
