# Written by `make crds` from operator/kvcairn_operator/resources/models.py.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachetenants.kvcairn.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kvcairn.io
  scope: Namespaced
  names:
    kind: CacheTenant
    plural: cachetenants
    singular: cachetenant
    categories:
    - kvcairn
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Cache
      type: string
      jsonPath: .spec.cache
    - name: Used
      type: string
      jsonPath: .status.used
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: 'A private share of a CacheCluster. A pod uses it with the label kvcairn.io/tenant: NAME.'
        required:
        - spec
        properties:
          spec:
            description: Whose tenant it is, and what it may hold.
            properties:
              cache:
                description: A CacheCluster in this namespace.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cache cannot be changed
                  rule: self == oldSelf
              name:
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
                description: 'The tenant''s name, if not this resource''s: two caches can then each have a tenant
                  of one name.'
              quota:
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write a number and a unit, with no space and no B, as in 512Mi, 8Gi or 1.5T
                  rule: type(self) == string && self.matches('^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$')
                - message: must be from 1Mi to 15Ti
                  rule: '!(type(self) == string && self.matches(''^[0-9]+([.][0-9]+)?([KMGT]i|[kMGT])$'')) || !quantity(self).isLessThan(quantity(''1Mi''))
                    && !quantity(self).isGreaterThan(quantity(''15Ti''))'
                description: Both a limit and a guarantee, for the whole cache.
              retention:
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: write a whole number and s, m, h or d, as in 90m, 12h or 7d, up to 999d
                  rule: type(self) == string && self.matches('^([1-9][0-9]{0,3}[smh]|[1-9][0-9]{0,2}d)$')
                description: Its KV is gone this long after it was computed, or after the cache's time if that is
                  shorter.
              credentialSecretName:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
                description: A Secret here whose key `credential` is to be the tenant's. By default one is generated.
              engineNamespaces:
                description: Other namespaces whose pods may use the cache as this tenant.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 256
                type: array
                x-kubernetes-list-type: set
            required:
            - cache
            type: object
            x-kubernetes-validations:
            - message: name cannot be changed
              rule: 'has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name)'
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
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 40 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: the name must start with a letter, and have at most 40 lower-case letters, digits and dashes
