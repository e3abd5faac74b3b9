AWSTemplateFormatVersion: "2010-09-09"
Description: The security group and the rights for cluster/aws.yaml.

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
  AdminCidr:
    Type: String
    Description: Where SSH may come from, such as 203.0.113.7/32. No wider than /16.
    AllowedPattern: '^[0-9.]+/(1[6-9]|2[0-9]|3[0-2])$'
  Bucket:
    Type: String
    Description: The nodes read all of it, and write only under runs/.

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: gramsld nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: AdminCidr}}
  AmongNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Ref: Group}
      SourceSecurityGroupId: {Ref: Group}
      IpProtocol: "-1"

  NodeRights:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject]
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}/*
          - Effect: Allow
            Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource:
              Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}/runs/*
          - Effect: Allow
            Action: ecr:GetAuthorizationToken
            Resource: "*"
          - Effect: Allow
            Action: [ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource:
              Fn::Sub: arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/gramsld-ray

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: NodeRights}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: NodeRights}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes, ec2:DescribeImages]
                Resource: "*"
              # A launch also names an image, a subnet, a group, a key and volumes.
              - Effect: Allow
                Action: ec2:RunInstances
                NotResource:
                  Fn::Sub: arn:${AWS::Partition}:ec2:*:*:instance/*
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: "*"
                Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": gramsld}}
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": gramsld}}
              # An account's first spot request needs the role AWSServiceRoleForEC2Spot.
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: gramsld-head, Roles: [{Ref: HeadRole}]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: gramsld-worker, Roles: [{Ref: WorkerRole}]}

Outputs:
  SecurityGroup:
    Description: For SecurityGroupIds in aws.yaml.
    Value: {Ref: Group}
