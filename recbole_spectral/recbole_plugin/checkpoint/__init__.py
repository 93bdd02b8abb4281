"""Save and load the state of a RecBole trainer in the plugin's checkpoint format."""
