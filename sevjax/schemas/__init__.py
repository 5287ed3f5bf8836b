"""Types that several layers share: examples, predictions and reports."""
