"""Why a reply is as it is: replay it, compare presets on it, and watch its samplers."""
