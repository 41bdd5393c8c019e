"""The bucketed path: tensors stay on the device, and padding keeps the number of their shapes small."""
