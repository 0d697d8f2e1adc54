"""The private parts behind GuideDataModule."""
