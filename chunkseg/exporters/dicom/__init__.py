"""DICOM exporters. Only these copy the patient's identity, which a planning system requires."""
