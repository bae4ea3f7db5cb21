"""`dgcli export`: a run as one ONNX file, whole or distilled into a small network."""
