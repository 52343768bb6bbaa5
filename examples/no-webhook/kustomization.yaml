# What the webhook does, for a Deployment and a container that are both named vllm.
# List this folder under `components` in your own kustomization, and put in your cache's name, its
# namespace and your registry. If your image sets PYTHONPATH, put its value before ours; if it sets
# VLLM_PLUGINS, add kvcairn to that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm}
      spec:
        template:
          metadata:
            labels: {kvcairn.io/cache: demo}
          spec:
            initContainers:
              - name: kvcairn-copy
                image: localhost/kvcairn-client:0.1.0
                command: [cp, -R, /opt/kvcairn-client/., /var/run/kvcairn/package]
                resources:
                  requests: {cpu: 100m, memory: 32Mi}
                  limits: {cpu: 100m, memory: 32Mi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                  readOnlyRootFilesystem: true
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                volumeMounts:
                  - {name: kvcairn-package, mountPath: /var/run/kvcairn/package}
            containers:
              - name: vllm
                env:
                  - {name: KVCAIRN_CACHE, value: "demo.my-namespace.svc:7480"}
                  - {name: KVCAIRN_CONNECTION_DIR, value: /var/run/kvcairn/connection}
                  - {name: KVCAIRN_VLLM, value: "1"}
                  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                  - {name: PYTHONPATH, value: /var/run/kvcairn/package}
                volumeMounts:
                  - {name: kvcairn-connection, mountPath: /var/run/kvcairn/connection, readOnly: true}
                  - {name: kvcairn-package, mountPath: /var/run/kvcairn/package, readOnly: true}
            volumes:
              - {name: kvcairn-connection, secret: {secretName: demo-connection, optional: true}}
              - {name: kvcairn-package, emptyDir: {}}
