"""The private parts behind GuideModule, one practice per file."""
