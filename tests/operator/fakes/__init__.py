"""Stand-ins for the API server and the kubelet."""
