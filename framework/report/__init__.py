"""What a run tells its user: console output, JSON logs, TensorBoard, MLflow and the HTML report."""
