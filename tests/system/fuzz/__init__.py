TARGETS = ("requests", "replies", "disk", "records", "traces")
