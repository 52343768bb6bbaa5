# Written by `make crds` from operator/kvcairn_operator/resources/models.py.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cacheclusters.kvcairn.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kvcairn.io
  scope: Namespaced
  names:
    kind: CacheCluster
    plural: cacheclusters
    singular: cachecluster
    categories:
    - kvcairn
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Tokens saved
      type: string
      jsonPath: .status.saved.tokens
    - name: GPU time saved
      type: string
      jsonPath: .status.saved.gpuTime
    - name: TTFT hit/miss
      type: string
      jsonPath: .status.saved.firstToken
    - name: Hit rate
      type: string
      jsonPath: .status.hitRate
    - name: Ready
      type: string
      jsonPath: .status.ready
    - name: Used
      type: string
      jsonPath: .status.used
    - name: Health
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].reason
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: 'A KV cache for LLM engines. A pod joins it with the label kvcairn.io/cache: NAME.'
        required:
        - spec
        properties:
          spec:
            description: What the cache is to be.
            properties:
              mode:
                default: Pool
                description: Pool runs `replicas` nodes anywhere. NodeLocal runs one on each machine, read through
                  shared memory.
                enum:
                - Pool
                - NodeLocal
                type: string
              replicas:
                default: 1
                description: Cache nodes. One that is to go first hands its sequences to the others. At 0, volumes
                  are kept.
                maximum: 1000
                minimum: 0
                type: integer
              tiers:
                properties:
                  device:
                    properties:
                      size:
                        description: On each node, reserved at start.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                          rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                        - message: must be from 1Mi to 15Ti
                          rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$''))
                            || !quantity(self).isLessThan(quantity(''1Mi'')) && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                      writePolicy:
                        default: WriteThrough
                        description: 'What the host tier backs up: all, what has had hitThreshold hits, or what
                          the device evicts.'
                        enum:
                        - WriteThrough
                        - WriteThroughSelective
                        - WriteBack
                        type: string
                      hitThreshold:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: Hits after which WriteThroughSelective backs a conversation up; 2 if unset.
                    required:
                    - size
                    type: object
                    x-kubernetes-validations:
                    - message: 'hitThreshold goes with writePolicy: WriteThroughSelective'
                      rule: '!has(self.hitThreshold) || self.writePolicy == ''WriteThroughSelective'''
                    description: GPU memory. Each node then requests one nvidia.com/gpu, and runs the CUDA image.
                  host:
                    properties:
                      size:
                        description: On each node, reserved at start.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                          rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                        - message: must be from 1Mi to 15Ti
                          rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$''))
                            || !quantity(self).isLessThan(quantity(''1Mi'')) && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                    required:
                    - size
                    type: object
                    description: Host memory. A pod's memory request is derived from it.
                  disk:
                    properties:
                      size:
                        description: Of each node's volume. About 7% of it is left to the file system. It can be
                          changed either way.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                          rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                        - message: must be from 128Mi to 15Ti
                          rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$''))
                            || !quantity(self).isLessThan(quantity(''128Mi'')) && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                      count:
                        maximum: 16
                        minimum: 1
                        type: integer
                        description: In Pool mode, how many such volumes each node has; 1 if unset.
                      extraPaths:
                        items:
                          maxLength: 255
                          pattern: ^(/[A-Za-z0-9_][-A-Za-z0-9_.]*)+$
                          type: string
                        maxItems: 15
                        type: array
                        x-kubernetes-list-type: set
                        description: In NodeLocal mode, where more disks are mounted on each machine. Each holds
                          `size` too.
                      storageClassName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: By default, the cluster's default class.
                      writePolicy:
                        default: WriteThrough
                        description: 'When the disk gets a sequence: as it is stored, after hitThreshold hits, or
                          as memory evicts it.'
                        enum:
                        - WriteThrough
                        - WriteThroughSelective
                        - WriteBack
                        type: string
                      hitThreshold:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: Hits after which WriteThroughSelective writes a conversation; 2 if unset.
                    required:
                    - size
                    type: object
                    x-kubernetes-validations:
                    - message: 'hitThreshold goes with writePolicy: WriteThroughSelective'
                      rule: '!has(self.hitThreshold) || self.writePolicy == ''WriteThroughSelective'''
                    description: A volume for each node, which outlives its restarts.
                  redis:
                    properties:
                      size:
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                          rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                        - message: must be from 1Mi to 15Ti
                          rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$''))
                            || !quantity(self).isLessThan(quantity(''1Mi'')) && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                        description: The memory of a Redis that the operator runs.
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: 'For your own Redis, Valkey or Sentinels: a Secret with `url`, and maybe `password`
                          and `ca.crt`.'
                      writePolicy:
                        enum:
                        - WriteThrough
                        - WriteThroughSelective
                        - WriteBack
                        type: string
                        description: When Redis gets a sequence. By default, when the disk does.
                      nodeSelector:
                        additionalProperties:
                          type: string
                        type: object
                        description: As in a pod, for a Redis that the operator runs.
                      tolerations:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        description: As in a pod, for a Redis that the operator runs.
                      podTemplate:
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            default: &id001 {}
                            description: Added to the pods.
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            default: &id002 {}
                            description: Added to the pods.
                            type: object
                          resources:
                            properties:
                              requests:
                                default: &id003 {}
                                description: By default some CPU, and memory for the tiers.
                                properties:
                                  cpu:
                                    description: As in 2, 0.1 or 100m.
                                    minimum: 0
                                    pattern: ^[0-9]*[.]?[0-9]+m?$
                                    x-kubernetes-preserve-unknown-fields: true
                                  memory:
                                    description: As in 9Gi.
                                    maxLength: 32
                                    x-kubernetes-int-or-string: true
                                    x-kubernetes-validations: &id004
                                    - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi
                                        or 1.5T
                                      rule: type(self) == string && isQuantity(self)
                                  hugepages-2Mi:
                                    description: Reserved huge pages, which hold a node's host tier in place of
                                      memory.
                                    maxLength: 32
                                    x-kubernetes-int-or-string: true
                                    x-kubernetes-validations: &id005
                                    - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi
                                        or 1.5T
                                      rule: type(self) == string && isQuantity(self)
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              limits:
                                default: &id006 {}
                                description: By default the memory that is requested.
                                properties:
                                  cpu:
                                    description: As in 2, 0.1 or 100m.
                                    minimum: 0
                                    pattern: ^[0-9]*[.]?[0-9]+m?$
                                    x-kubernetes-preserve-unknown-fields: true
                                  memory:
                                    description: As in 9Gi.
                                    maxLength: 32
                                    x-kubernetes-int-or-string: true
                                    x-kubernetes-validations: &id007
                                    - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi
                                        or 1.5T
                                      rule: type(self) == string && isQuantity(self)
                                  hugepages-2Mi:
                                    description: Reserved huge pages, which hold a node's host tier in place of
                                      memory.
                                    maxLength: 32
                                    x-kubernetes-int-or-string: true
                                    x-kubernetes-validations: &id008
                                    - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi
                                        or 1.5T
                                      rule: type(self) == string && isQuantity(self)
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              claims:
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                                description: As in a container.
                            type: object
                            default: {}
                            description: Laid over the derived resources of our container.
                          args:
                            description: Added to our container's. Of a flag that is given twice, the later counts.
                            items:
                              type: string
                            type: array
                          env:
                            description: Added to our container.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          envFrom:
                            description: Added to our container.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          volumeMounts:
                            description: Added to our container.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          volumes:
                            description: Added to the pods.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          containers:
                            description: Sidecars.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          initContainers:
                            description: Added to the pods.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          tolerations:
                            description: Added to the pods. One with the key of a default replaces that.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          imagePullSecrets:
                            description: Added to the chart's.
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          nodeSelector:
                            additionalProperties:
                              type: string
                            type: object
                            description: As in a pod. In NodeLocal mode it chooses the machines.
                          affinity:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            description: As in a pod. By default a Pool's nodes are spread over zones where that
                              is possible.
                          topologySpreadConstraints:
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                            description: As in a pod. By default a Pool's nodes are spread over machines where that
                              is possible.
                          priorityClassName:
                            type: string
                            description: As in a pod.
                          runtimeClassName:
                            type: string
                            description: As in a pod.
                          securityContext:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            description: Replaces the pods' own, as where the platform assigns user ids.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Changes to the pod of a Redis that the operator runs. Any other field of a
                          pod's spec is passed on.
                    type: object
                    x-kubernetes-validations:
                    - message: give size for a Redis that the operator runs, or secretName for your own, and not
                        both
                      rule: has(self.size) != has(self.secretName)
                    - message: nodeSelector, tolerations and podTemplate are for a Redis that the operator runs
                      rule: has(self.size) || !(has(self.nodeSelector) || has(self.tolerations) || has(self.podTemplate))
                    description: A directory of what nodes hold, and a tier that they share. Needed past 16 nodes.
                  s3:
                    properties:
                      url:
                        description: As in s3://BUCKET/PREFIX. The bucket must exist, and no other cache may use
                          the prefix.
                        maxLength: 512
                        pattern: ^s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_=-][A-Za-z0-9_.=-]*)*/?$
                        type: string
                      size:
                        description: What it may hold, from all nodes together. Each node needs a thousandth of
                          that in memory.
                        maxLength: 32
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                          rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                        - message: must be from 1Mi to 15Ti
                          rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$''))
                            || !quantity(self).isLessThan(quantity(''1Mi'')) && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                      endpoint:
                        maxLength: 512
                        pattern: ^https?://([A-Za-z0-9_.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[A-Za-z0-9_./-]*)?$
                        type: string
                        description: Its server if that is not AWS, as in https://HOST:PORT.
                      region:
                        maxLength: 63
                        pattern: ^[a-zA-Z0-9-]+$
                        type: string
                        description: The bucket's region.
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and maybe the server's
                          `ca.crt`.
                      serviceAccountName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                        description: 'In place of a Secret: the nodes'' service account, to which the platform gives
                          a role.'
                      writePolicy:
                        enum:
                        - WriteThrough
                        - WriteThroughSelective
                        - WriteBack
                        type: string
                        description: When S3 gets a sequence. By default, when Redis does, or else the disk.
                    required:
                    - url
                    - size
                    type: object
                    x-kubernetes-validations:
                    - message: give secretName for keys, or serviceAccountName for the pods' own identity, and not
                        both
                      rule: '!has(self.secretName) || !has(self.serviceAccountName)'
                    description: A tier in an S3 bucket that all nodes share, beside or instead of Redis.
                required:
                - host
                type: object
                x-kubernetes-validations:
                - message: 'with a disk, the device holds copies only: set the disk''s writePolicy instead'
                  rule: '!has(self.device) || !has(self.disk) || self.device.writePolicy == ''WriteThrough'''
                - message: 'Redis and S3 get a sequence at the same time: give one writePolicy'
                  rule: '!has(self.s3) || !has(self.s3.writePolicy) || !has(self.redis) || !has(self.redis.writePolicy)
                    || self.s3.writePolicy == self.redis.writePolicy'
                description: Where pages are kept.
              tls:
                properties:
                  enabled:
                    default: true
                    description: Without it, pages cross the network unencrypted.
                    type: boolean
                  secretName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A Secret with tls.crt, tls.key and ca.crt, for NAME.NAMESPACE.svc. By default one
                      is issued.
                type: object
                x-kubernetes-validations:
                - message: 'secretName needs enabled: true'
                  rule: self.enabled || !has(self.secretName)
                default: {}
                description: Encryption between engines and nodes.
              engineNamespaces:
                description: Other namespaces whose pods may use the cache as the default tenant.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 256
                type: array
                x-kubernetes-list-type: set
              networkPolicy:
                properties:
                  enabled:
                    default: true
                    description: Let only this namespace, the engines' namespaces and the operator reach the nodes'
                      data port.
                    type: boolean
                type: object
                default: {}
                description: Who can connect to the nodes.
              transferNetwork:
                maxLength: 317
                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
                description: A Multus network for large transfers, as NAME or NAMESPACE/NAME. Nodes and labelled
                  pods join it.
              nixl:
                type: boolean
                description: Let engines read through NIXL, as for RDMA. It has no credential and no TLS, so no
                  CacheTenants.
              handOverSeconds:
                default: 120
                description: How long a node that stops may take to save its sequences, the most valuable first.
                maximum: 86400
                minimum: 5
                type: integer
              surge:
                default: true
                description: Add a node for as long as a restart or a drain takes, if the others have no room for
                  its sequences.
                type: boolean
              overlapSeconds:
                default: 300
                description: How long nodes still take an old credential, or clients without TLS, after engines
                  got the new.
                maximum: 604800
                minimum: 0
                type: integer
              retention:
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write a whole number and s, m, h or d, as in 90m, 12h or 7d, up to 999d
                  rule: type(self) == string && self.matches('^([1-9][0-9]{0,3}[smh]|[1-9][0-9]{0,2}d)$')
                description: KV is gone from every tier this long after it was computed, as in 12h or 7d.
              volumeRetention:
                default: Delete
                description: What becomes of a volume when its node is scaled away or the CacheCluster is deleted.
                enum:
                - Delete
                - Retain
                type: string
              image:
                type: string
                description: Pins the nodes' image. By default it is the one that the chart names.
              podTemplate:
                properties:
                  labels:
                    additionalProperties:
                      type: string
                    default: *id001
                    description: Added to the pods.
                    type: object
                  annotations:
                    additionalProperties:
                      type: string
                    default: *id002
                    description: Added to the pods.
                    type: object
                  resources:
                    properties:
                      requests:
                        default: *id003
                        description: By default some CPU, and memory for the tiers.
                        properties:
                          cpu:
                            description: As in 2, 0.1 or 100m.
                            minimum: 0
                            pattern: ^[0-9]*[.]?[0-9]+m?$
                            x-kubernetes-preserve-unknown-fields: true
                          memory:
                            description: As in 9Gi.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id004
                          hugepages-2Mi:
                            description: Reserved huge pages, which hold a node's host tier in place of memory.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id005
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      limits:
                        default: *id006
                        description: By default the memory that is requested.
                        properties:
                          cpu:
                            description: As in 2, 0.1 or 100m.
                            minimum: 0
                            pattern: ^[0-9]*[.]?[0-9]+m?$
                            x-kubernetes-preserve-unknown-fields: true
                          memory:
                            description: As in 9Gi.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id007
                          hugepages-2Mi:
                            description: Reserved huge pages, which hold a node's host tier in place of memory.
                            maxLength: 32
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations: *id008
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      claims:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        description: As in a container.
                    type: object
                    default: {}
                    description: Laid over the derived resources of our container.
                  args:
                    description: Added to our container's. Of a flag that is given twice, the later counts.
                    items:
                      type: string
                    type: array
                  env:
                    description: Added to our container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  envFrom:
                    description: Added to our container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: Added to our container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: Added to the pods.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  containers:
                    description: Sidecars.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  initContainers:
                    description: Added to the pods.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  tolerations:
                    description: Added to the pods. One with the key of a default replaces that.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  imagePullSecrets:
                    description: Added to the chart's.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    type: object
                    description: As in a pod. In NodeLocal mode it chooses the machines.
                  affinity:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: As in a pod. By default a Pool's nodes are spread over zones where that is possible.
                  topologySpreadConstraints:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    description: As in a pod. By default a Pool's nodes are spread over machines where that is possible.
                  priorityClassName:
                    type: string
                    description: As in a pod.
                  runtimeClassName:
                    type: string
                    description: As in a pod.
                  securityContext:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Replaces the pods' own, as where the platform assigns user ids.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                default: {}
                description: Changes to the nodes' pods. Any other field of a pod's spec is passed on.
            required:
            - tiers
            type: object
            x-kubernetes-validations:
            - message: mode cannot be changed; make another CacheCluster
              rule: self.mode == oldSelf.mode
            - message: 'NodeLocal mode runs a node on each machine: drop replicas, and use podTemplate.nodeSelector'
              rule: self.mode != 'NodeLocal' || self.replicas == 1
            - message: 'NodeLocal mode uses each machine''s own disk: leave storageClassName out'
              rule: self.mode != 'NodeLocal' || !has(self.tiers.disk) || !has(self.tiers.disk.storageClassName)
            - message: for several disks, give tiers.disk.count in Pool mode, and extraPaths in NodeLocal mode
              rule: '!has(self.tiers.disk) || (self.mode == ''NodeLocal'' ? !has(self.tiers.disk.count) : !has(self.tiers.disk.extraPaths))'
            - message: 'past 16 replicas, lookups need the directory: add tiers.redis'
              rule: self.replicas <= 16 || has(self.tiers.redis)
            - message: podTemplate.resources.requests.memory must be at least 128Mi above tiers.host.size, or left
                out
              rule: '!has(self.podTemplate.resources.requests.memory) || has(self.podTemplate.resources.limits.hugepages__dash__2Mi)
                || type(self.podTemplate.resources.requests.memory) != string || !isQuantity(self.podTemplate.resources.requests.memory)
                || type(self.tiers.host.size) != string || !isQuantity(self.tiers.host.size) || !quantity(self.podTemplate.resources.requests.memory).isLessThan(quantity(self.tiers.host.size).add(quantity(''128Mi'')))'
            - message: podTemplate.resources.limits.memory must be at least 128Mi above tiers.host.size, or left
                out
              rule: '!has(self.podTemplate.resources.limits.memory) || has(self.podTemplate.resources.limits.hugepages__dash__2Mi)
                || type(self.podTemplate.resources.limits.memory) != string || !isQuantity(self.podTemplate.resources.limits.memory)
                || type(self.tiers.host.size) != string || !isQuantity(self.tiers.host.size) || !quantity(self.podTemplate.resources.limits.memory).isLessThan(quantity(self.tiers.host.size).add(quantity(''128Mi'')))'
          status:
            description: What the operator last saw.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                items:
                  properties:
                    type:
                      description: What it is about.
                      type: string
                    status:
                      description: Whether that is so.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in a word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it is about.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When the status last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
                description: Ready; and for a CacheCluster, Progressing and Degraded.
              connectionSecret:
                type: string
                description: 'The Secret here with all that an engine needs: address, credential and ca.crt.'
              used:
                type: string
                description: What is stored on all nodes, and the room that there is for it.
              replicas:
                type: integer
                description: Nodes that exist.
              readyReplicas:
                type: integer
                description: Nodes that are ready.
              ready:
                type: string
                description: Nodes that are ready, of those wanted.
              selector:
                type: string
                description: Selects the nodes' pods.
              address:
                type: string
                description: What engines connect to.
              hitRate:
                type: string
                description: The part of the last 15 minutes' prompt tokens that was loaded from the cache.
              saved:
                description: What engines were spared in the last 15 minutes.
                properties:
                  tokens:
                    description: Loaded, beyond what the engines had themselves.
                    type: string
                  gpuTime:
                    type: string
                    description: What their prefill would have taken, at the rates that the engines measured.
                  firstToken:
                    type: string
                    description: The mean time to the first token with a hit, and without.
                required:
                - tokens
                type: object
              sizing:
                description: The hit rate of about the last hour, and what it would have been with another capacity.
                properties:
                  half:
                    description: With half the capacity.
                    type: string
                  current:
                    description: As it was.
                    type: string
                  double:
                    description: With twice the capacity.
                    type: string
                  quadruple:
                    description: With four times the capacity.
                    type: string
                required:
                - half
                - current
                - double
                - quadruple
                type: object
              engines:
                type: integer
                description: Engines that are connected.
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 40 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: the name must start with a letter, and have at most 40 lower-case letters, digits and dashes
